"""The start of a script that saves checkpoints, and what its log shows."""

import re

PRELUDE = """
    import glob, os, signal, sys, time, zipfile
    from airflow_zernel import training

    folder, restart = os.environ["ZERNEL_CHECKPOINT_DIR"], int(os.environ["ZERNEL_RESTART"])
    leads = os.environ["RANK"] == "0"
    step_of = lambda path: int(zipfile.ZipFile(path).read("a/step"))
    print("from", os.path.basename(training.resume_from() or "scratch"), sys.argv[1:] and "as told" or "untold")

    def save(name, step=0):  # in the layout of torch.save
        os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
        with zipfile.ZipFile(f"{folder}/{name}", "w") as archive:
            archive.writestr(zipfile.ZipInfo("a/data.pkl"), b"N.")  # undated, so equal on every node
            archive.writestr(zipfile.ZipInfo("a/step"), str(step))

    def write(name, content=b"weights"):  # in a format that does not show whether it is whole
        with open(f"{folder}/{name}", "wb") as file:
            file.write(content)

    def until(condition):
        while not condition():
            time.sleep(0.05)

    def wait_for(cue):
        print("waiting for", cue)
        until(lambda: os.path.exists(f"{folder}/../{cue}"))

    def backups():
        return glob.glob(f"{folder}/.zernel/spares/*")

    def break_down():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """


def beginnings(task):
    return re.findall(r"^\[rank \d\] from (.*)", task.wait().log, re.MULTILINE)
