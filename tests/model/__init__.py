"""Runs generated programs as real jobs, and holds what happens against a model of the promises.

    language    what a program is made of
    generator   makes a program from a seed
    reference   the model, which knows nothing of the product or of Django
    tasks       runs a program's scripts as real jobs
    site        does an operator's actions to those jobs, and looks at them
    trial       runs one program in this thread, and has the model follow each move
    shrinking   makes a failing program small
    guards      takes fixes out of the product, to show that the model would notice
    bulk        a second model, of bulk jobs and `keep`
    turns       a third, of who gets a slot or a limit's room while many jobs run at once
    calendars   a fourth, of a schedule's bounds, `overlap` and `catch_up`

For a long run: python -m tests.model sqlite --programs 5000 --seed 1

The model never says in what order things happen where no promise does. It is told each move that
the product made, and objects if that move was not allowed, or if one that was owed never came.
"""
