"""What Ray runs in its workers: functions and classes that stand in for the user's own.

They connect the worker to this engine, keep the memory guard informed, and pack what is raised.
"""
