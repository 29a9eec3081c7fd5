from celery import shared_task

urlpatterns = []


@shared_task(name="only in the URLconf")
def hidden():
    return "found"
