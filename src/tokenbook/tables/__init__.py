"""Reads tables as people save them: CSV, workbooks and Parquet. Bills and logs both come as these.

`grid.py` turns a small file into rows of text. `files.py` opens one of any size as a `TableStream`
(`stream.py`), which `text.py` and `parquet.py` implement. `values.py` parses one number or date,
and `parts.py` finds an export's files.
"""
