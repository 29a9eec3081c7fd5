from celery import shared_task

from . import after


@shared_task(name="shop.send_survey", bind=True, acks_late=True)
def forward_survey(self, order_id):
    after.send_survey.using(dedupe_key=f"celery:{self.request.id}").enqueue(order_id)
