"""Train once for each value of a hyperparameter, with `.expand()`, and pick the best.

Each trial is a job of its own. On hosts they wait for free GPUs, and on Kubernetes for the scheduler or the queue.
"""

from airflow.sdk import dag, task

from airflow_zernel import targets

TARGET = targets.local()  # its Python needs scikit-learn


@dag(schedule=None, params={"gammas": [0.00001, 0.001, 0.1]}, tags=["zernel"])
def sweep():
    @task
    def gammas(params):
        return params["gammas"]

    @task.zernel_train(target=TARGET, launcher="direct", map_index_template="gamma={{ task.op_kwargs.gamma }}")
    def trial(gamma):
        from sklearn.datasets import load_digits
        from sklearn.model_selection import cross_val_score
        from sklearn.svm import SVC

        scores = cross_val_score(SVC(gamma=gamma), *load_digits(return_X_y=True), cv=3)
        return {"gamma": gamma, "accuracy": scores.mean()}

    @task
    def best(trials):
        return max((trial["result"] for trial in trials), key=lambda result: result["accuracy"])

    best(trial.expand(gamma=gammas()))


sweep()
