"""The receiving end of a relay. The sending end is a part of the worker: `worker.publisher`."""
