"""Trains in a child process that kills itself at a chosen moment."""

import itertools
import os
import signal
import sys

import trimtab


def train_until(event_number, recipe, folder):
    """Count the times that a file of the run is opened, renamed or removed, and die just before `event_number`."""
    os.chdir(folder)
    events = itertools.count()
    watched = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.rmtree")

    def hook(event, arguments):
        if event in watched and f"{os.sep}killed" in str(arguments[0]) and next(events) == event_number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    trimtab.train(recipe)
