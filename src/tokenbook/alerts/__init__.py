"""Alert rules, the history of the alerts they raise, and delivery to notification channels.

Start with `check.py`, which runs every rule. An alert is recorded once (`state.py`), with one
delivery for each channel (`delivery.py`), so any number of processes may run the rules.
"""
