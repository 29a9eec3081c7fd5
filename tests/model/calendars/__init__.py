"""A model of one stored schedule: its bounds, `overlap` and `catch_up`, beside an operator.

Times are seconds from the start of a program. Instants are whole minutes, and nothing else is.
"""
