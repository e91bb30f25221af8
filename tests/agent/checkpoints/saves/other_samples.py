"""Write the samples of other libraries' formats into the current folder."""

import os
import shutil

os.environ["KERAS_BACKEND"] = "jax"

import h5py
import keras
import numpy
import safetensors.numpy
import xgboost

model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.save("model.keras")
model.save_weights("model.weights.h5")
for version in ("earliest", "latest"):
    with h5py.File(f"{version}.h5", "w", libver=version) as file:
        file["first"] = numpy.ones(9)
        file.flush()
        shutil.copyfile(f"{version}.h5", f"open-{version}.h5")  # as a kill would leave it
        file["second"] = numpy.ones(9)
safetensors.numpy.save_file({"weight": numpy.ones(9)}, "model.safetensors")
booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(numpy.eye(2), label=[0, 1]), 1)
booster.save_model("booster.json")
booster.save_model("booster.ubj")
