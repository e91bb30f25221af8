"""A training script that needs no PyTorch."""

# It takes a folder, and a gate: a file that lets it finish. Each rank notes each step in the folder's `steps-<rank>`.
COUNTER = """
    import os, signal, sys, time, zipfile

    folder, gate, resume = sys.argv[1], sys.argv[2], sys.argv[3:]
    rank, restart = os.environ["RANK"], os.environ["ZERNEL_RESTART"]
    start = int(os.environ.get("EARLIER_STARTS", 0)) + int(restart)
    step = int(zipfile.ZipFile(resume[0]).read("last/step")) if resume else 0
    print(f"restart {restart} begins at step {step}")

    def save(path):  # in the layout of torch.save
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("last/data.pkl", b"N.")
            archive.writestr("last/step", str(step))

    while not os.path.exists(gate):
        step += 1
        with open(f"{folder}/steps-{rank}", "a") as steps:
            steps.write(f"{start} {time.time()}\\n")
        if rank == "0" and step % 5 == 0:
            save(f"{folder}/step-{step}.pt")
            print(f"restart {restart} saved {step}")
        time.sleep(0.2)
    """

# Prints until its gate is there.
TICKER = """
    import itertools, os, sys, time
    for n in itertools.takewhile(lambda n: not os.path.exists(sys.argv[1]), itertools.count(1)):
        print("tick", n, "pid", os.getpid())
        time.sleep(0.2)
    """
