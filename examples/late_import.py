"""Import settings.py only after a pause, so that there is time to edit it."""

import importlib
import time

time.sleep(4)
print("the job reads LR =", importlib.import_module("settings").LR)
