import pytest
from celery import Celery, _state

from django_zmsched import conf
from django_zmsched.contrib.celery import adopt, adoption


@pytest.fixture
def app():
    """Adopted, with a broker that cannot be reached."""
    earlier = _state.get_current_app()
    made = Celery("adopted", broker="redis+socket:///nonexistent/broker.sock")
    adopt(made)
    yield made
    earlier.set_current()
    adoption.adoptions.clear()
    conf.forget()


@pytest.fixture
def add(app):
    @app.task(name="add", shared=False)
    def add(x, y):
        return x + y

    return add


@pytest.fixture
def task(app):
    def declare(function, options):
        function.__name__ = "it"  # Celery cannot take a lambda's own name.
        return app.task(function, **{"name": "it", "shared": False, **options})

    return lambda **options: lambda function: declare(function, options)


@pytest.fixture
def hear():
    """Connects a receiver of one of Celery's signals, until the test ends."""
    connected = []

    def connect(signal, receiver):
        connected.append((signal, signal.connect(receiver)))

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)
