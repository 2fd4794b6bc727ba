"""What Windows lacks or refuses, imitated on a POSIX system.

As a program, it runs each command but `bench` under that imitation, in the working directory.
"""

import errno
import fcntl
import os
import signal
import sys
import warnings

import pytest


def imitate_files(patch):
    """No descriptor for a folder, no sync without write access, and no rename onto a file."""
    real_open, real_fsync, real_rename = os.open, os.fsync, os.rename

    def open_no_folder(path, *arguments, **keywords):
        is_rmtree = sys._getframe(1).f_globals["__name__"] == "shutil"  # has a way for Windows
        if os.path.isdir(path) and not is_rmtree:  # noqa: PTH112
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real_open(path, *arguments, **keywords)

    def fsync_if_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real_fsync(descriptor)

    def rename_onto_nothing(source, destination, **keywords):
        if os.path.lexists(destination):
            raise FileExistsError(errno.EEXIST, "File exists", destination)
        real_rename(source, destination, **keywords)

    patch.setattr(os, "open", open_no_folder)
    patch.setattr(os, "fsync", fsync_if_writable)
    patch.setattr(os, "rename", rename_onto_nothing)


COMMANDS = [
    "show attention",
    "count base",
    "compare tiny",
    "report tiny",
    "check port.py:forward",
    "train --out run --steps 2 --set num_beams=1",
    "train --out run --steps 3 --resume --impl flax",
    "train --out run --steps 1 --set num_beams=1 --overwrite",
    "generate run --text zweiundvierzig --impl all --max-new-tokens 2",
]

if __name__ == "__main__":
    import portalocker  # noqa: F401 (for sacrebleu; on the real Windows it does without fcntl)

    imitate_files(pytest.MonkeyPatch())
    sys.modules["fcntl"] = None
    vars(os).pop("sched_getaffinity", None)
    del signal.SIGHUP, signal.SIGALRM
    # There, a file that is opened without an encoding is not UTF-8.
    warnings.filterwarnings("error", category=EncodingWarning, module="triptych|impl_")

    from triptych.cli import main

    for command in COMMANDS:
        with pytest.raises(SystemExit) as ending:
            main(command.split())
        assert ending.value.code == 0, command
