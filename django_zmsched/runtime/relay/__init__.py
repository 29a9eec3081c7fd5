"""The far end of a relay. The near end is a part of the worker: `worker.publisher`."""
