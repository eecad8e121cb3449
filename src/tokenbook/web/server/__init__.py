"""Runs the dashboard's app, and adds sign-in, browser guards and Prometheus metrics to it.

Start with serving.py. subprocess.py runs the same server as a child process of `serve`.
"""
