"""Retrain every night, and promote the new model only if it beats the one in use.

The promotion is an asset event, so any DAG that is scheduled on `PROMOTED` starts with the checkpoint in hand.
"""

from datetime import datetime

from airflow.sdk import Asset, Variable, dag, task

from airflow_zernel import targets, training

TARGET = targets.local()  # its Python needs scikit-learn
MODELS = "~/nightly-models"
CHAMPION = "nightly_champion"  # the Variable that describes the model in use
PROMOTED = Asset("nightly_model")


@dag(
    schedule="@daily",
    start_date=datetime(2026, 1, 1),
    catchup=False,
    max_active_runs=1,  # so that two runs never compare with the same champion
    params={"epochs": 30},
    tags=["zernel"],
)
def nightly_retraining():
    @task.zernel_train(target=TARGET, launcher="direct", checkpoint_dir=MODELS + "/{{ run_id | replace(':', '') }}")
    def train(params):
        import os

        import joblib
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split
        from sklearn.neural_network import MLPClassifier

        pixels, labels = load_digits(return_X_y=True)
        seen, held_out, seen_labels, held_out_labels = train_test_split(pixels / 16, labels, random_state=0)
        model = MLPClassifier(random_state=0)
        for epoch in range(1, params["epochs"] + 1):
            model.partial_fit(seen, seen_labels, classes=range(10))
            training.report(step=epoch, loss=model.loss_, accuracy=model.score(held_out, held_out_labels))

        folder = os.environ["ZERNEL_CHECKPOINT_DIR"]
        os.makedirs(folder, exist_ok=True)
        joblib.dump(model, f"{folder}/model.joblib")
        training.checkpoint(f"{folder}/model.joblib")

    @task.short_circuit
    def is_better(metrics):
        champion = Variable.get(CHAMPION, default={"accuracy": 0}, deserialize_json=True)
        print(f"The new model gets {metrics['accuracy']:.2%} right, and the one in use {champion['accuracy']:.2%}.")
        return metrics["accuracy"] > champion["accuracy"]

    @task(outlets=[PROMOTED])
    def promote(checkpoint, metrics, outlet_events):
        champion = {"checkpoint": checkpoint, "accuracy": metrics["accuracy"]}
        Variable.set(CHAMPION, champion, serialize_json=True)
        outlet_events[PROMOTED].extra = champion

    trained = train()
    is_better(trained["metrics"]) >> promote(trained["checkpoint"], trained["metrics"])


nightly_retraining()
