"""On the path of a program that runs on hosts. It gives way to the real `ray`."""

from tidegate.launch.joining import load_ray

load_ray()
