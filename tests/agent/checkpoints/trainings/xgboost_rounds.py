"""Each node trains the same model, and the first saves it."""

import os
import sys

import numpy
import xgboost
from pausing import after_step

folder, *resume = sys.argv[1:]


class Pause(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        after_step(model.num_boosted_rounds())


rows = numpy.random.default_rng(0).normal(size=(64, 4))
data = xgboost.DMatrix(rows, label=rows.sum(axis=1))
model = xgboost.Booster(model_file=resume[0]) if resume else None
first = model.num_boosted_rounds() if model else 0
print("began at step", first)
saver = [xgboost.callback.TrainingCheckPoint(folder, interval=4)] if os.environ["RANK"] == "0" else []
model = xgboost.train({"nthread": 1}, data, 12 - first, xgb_model=model, callbacks=[*saver, Pause()])
print("trained", numpy.abs(model.predict(data)).sum())
