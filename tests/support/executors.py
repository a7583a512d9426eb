"""A stand-in for a pool of processes."""

import pickle
from concurrent.futures import Executor, Future


class Inline(Executor):
    """Saves the seconds that starting a process takes, but still pickles what would cross."""

    def __init__(self, *arguments):
        pass

    def submit(self, *call):
        function, *arguments = pickle.loads(pickle.dumps(call))
        (future := Future()).set_result(pickle.loads(pickle.dumps(function(*arguments))))
        return future
