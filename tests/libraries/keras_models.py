"""Keras 3 on its JAX backend, through `stateless_call` and Keras's own losses and means."""

import os
from unittest import mock

import jax
import numpy as np

from tests.libraries.cases import (
    CLASSES,
    FEATURES,
    LENGTH,
    VOCABULARY,
    Cases,
    filled,
    images,
    mlp,
    mlp_weights,
    sentences,
    series,
    table,
)

cases = Cases()
# `filled` replaces the values, and each random initializer would compile a program.
BLANK = {"kernel_initializer": "zeros"}
RECURRENT = {"recurrent_initializer": "zeros", **BLANK}


def import_keras():
    """Keras sets variables of its own as it loads, which other tests' jobs should not inherit."""
    with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
        import keras

    return keras


def stateless(model):
    """The trainable values, and a training call that closes over the statistics and the seeds."""
    state = [np.asarray(v.value) for v in model.non_trainable_variables]

    def call(params, x):
        return model.stateless_call(params, state, x, training=True)[0]

    return filled([np.empty(v.shape) for v in model.trainable_variables]), call


def sequential(shape, *layers, dtype="float32"):
    keras = import_keras()
    return stateless(keras.Sequential([keras.Input(shape, dtype=dtype), *layers]))


@cases.on(table)
def keras_classifier():
    keras = import_keras()
    params, call = sequential(
        (FEATURES,), keras.layers.Dense(7, "gelu", **BLANK), keras.layers.Dense(CLASSES, **BLANK)
    )
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return params, lambda p, batch, key: entropy(batch["label"], call(p, batch["x"]))


@cases.on(table)
def keras_sample_weights():
    huber = import_keras().losses.Huber(reduction="mean_with_sample_weight")

    def loss(params, batch, key):
        return huber(batch["y"], mlp(params, batch["x"]), sample_weight=batch["weight"])

    return mlp_weights(2), loss


@cases.on(table)
def keras_dice():
    """A ratio of sums over the whole batch."""
    keras = import_keras()

    def loss(params, batch, key):
        predicted = keras.ops.sigmoid(mlp(params, batch["x"]))
        return keras.losses.Dice()(batch["y"] > 0, predicted)

    return mlp_weights(2), loss


@cases.on(table)
def keras_circle():
    """Metric learning over all pairs of rows."""
    circle = import_keras().losses.Circle(gamma=4.0)
    return mlp_weights(4), lambda p, batch, key: circle(batch["label"], mlp(p, batch["x"]))


@cases.on(table)
def keras_mean_beside_a_roll():
    keras = import_keras()

    def loss(params, batch, key):
        a, b = mlp(params, batch["x"]), mlp(params, batch["view"])
        cosine = keras.losses.CosineSimilarity()
        return cosine(a, b) - 0.5 * cosine(a, keras.ops.roll(b, 1, axis=0))

    return mlp_weights(4), loss


@cases.on(images)
def keras_batch_norm():
    keras = import_keras()
    params, call = sequential(
        (4, 4, 2),
        keras.layers.Conv2D(5, 2, use_bias=False, **BLANK),
        keras.layers.BatchNormalization(),
        keras.layers.ReLU(),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(CLASSES, "softmax", **BLANK),
    )
    entropy = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)

    def loss(params, batch, key):
        return entropy(keras.ops.one_hot(batch["label"], CLASSES), call(params, batch["image"]))

    return params, loss


@cases.on(table)
def keras_dropout():
    """The draws come from the layers' seed states, and not from the key."""
    keras = import_keras()
    params, call = sequential(
        (FEATURES,),
        keras.layers.GaussianNoise(0.3, seed=1),
        keras.layers.Dense(7, "tanh", **BLANK),
        keras.layers.Dropout(0.4, seed=2),
        keras.layers.Dense(2, **BLANK),
    )
    error = keras.losses.MeanSquaredError()
    return params, lambda p, batch, key: error(batch["y"], call(p, batch["x"]))


@cases.on(sentences)
def keras_masked_lstm():
    keras = import_keras()
    params, call = sequential(
        (LENGTH,),
        keras.layers.Embedding(VOCABULARY, 5, "zeros", mask_zero=True),
        keras.layers.LSTM(2, return_sequences=True, **RECURRENT),
        keras.layers.Dense(VOCABULARY, **BLANK),
        dtype="int32",
    )
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    return params, lambda p, batch, key: entropy(batch["targets"], call(p, batch["tokens"]))


@cases.on(series)
def keras_gru_with_dropout():
    keras = import_keras()
    gru = keras.layers.GRU(2, dropout=0.3, recurrent_dropout=0.3, seed=3, **RECURRENT)
    params, call = sequential((LENGTH, 2), gru)
    error = keras.losses.LogCosh()
    return params, lambda p, batch, key: error(batch["y"], call(p, batch["x"]))


@cases.on(series)
def keras_attention():
    keras = import_keras()
    x = keras.Input((LENGTH, 2))
    attention = keras.layers.MultiHeadAttention(2, 4, dropout=0.2, seed=4, **BLANK)
    h = keras.layers.Dense(5, **BLANK)(x)
    h = keras.layers.LayerNormalization()(h + attention(h, h, use_causal_mask=True))
    y = keras.layers.Dense(2, **BLANK)(keras.layers.GlobalAveragePooling1D()(h))
    params, call = stateless(keras.Model(x, y))
    error = keras.losses.MeanAbsoluteError()
    return params, lambda p, batch, key: error(batch["y"], call(p, batch["x"]))


@cases.on(table)
def keras_regularizers():
    """Keras divides an activity penalty by the number of rows."""
    keras = import_keras()
    dense = keras.layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1", **BLANK)
    model = keras.Sequential([keras.Input((FEATURES,)), dense])

    def loss(params, batch, key):
        y, _, penalties = model.stateless_call(params, [], batch["x"], return_losses=True)
        return keras.losses.MeanSquaredError()(batch["y"], y) + 10 * sum(penalties)

    return stateless(model)[0], loss


@cases.on(table)
def keras_mixup():
    """Each row is blended with a random other, by a draw from a beta distribution."""
    keras = import_keras()

    def loss(params, batch, key):
        rows = len(batch["x"])
        first, second = jax.random.split(key)
        other = keras.random.shuffle(keras.ops.arange(rows), seed=first)
        share = keras.random.beta((rows, 1), 0.8, 0.8, seed=second)
        x, y = (share * v + (1 - share) * v[other] for v in (batch["x"], batch["y"]))
        return keras.losses.MeanSquaredError()(y, mlp(params, x))

    return mlp_weights(2), loss
