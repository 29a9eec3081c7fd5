from django_zmsched import JobContext, job

from .models import Reminder


@job(name="marketplace.remind", atomic=True)
def remind(ctx: JobContext, contract_id: int, seller: str) -> None:
    Reminder.objects.create(contract_id=contract_id, seller=seller, due_at=ctx.due_at)
