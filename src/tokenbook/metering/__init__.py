"""Turns a call's request and response into priced records.

`CallRecorder` in `recorder.py` handles live calls, and `meter_finished` in `finished.py` handles
calls that are already over. Both use `ResponseMeter` to read the response and build the record.
"""
