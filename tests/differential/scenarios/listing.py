from collections import defaultdict

#: By session, in order.
SCENARIOS = defaultdict(list)


def scenario(*sessions):
    def add(function):
        for each in sessions:
            SCENARIOS[each].append(function)
        return function

    return add
