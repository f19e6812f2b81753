"""Importing an engine takes a quarter of a minute, and hooking it cannot be undone."""

import multiprocessing
import os
import traceback

import pytest


def forked(**env):
    """``@forked(...)`` runs the function below it in a copy of this process, with ``env`` set."""

    def start(body):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe(duplex=False)

        def main():
            os.environ.update(env)
            try:
                body()
            except BaseException:  # noqa: BLE001 - the parent raises it
                theirs.send(traceback.format_exc())
            else:
                theirs.send(None)

        child = context.Process(target=main)
        child.start()
        theirs.close()
        try:
            failure = ours.recv() if ours.poll(300) else "it did not end"
        finally:
            child.kill()
            child.join()
        if failure:
            pytest.fail(failure, pytrace=False)

    return start
