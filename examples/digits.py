"""Train a small SiLU network, written in plain NumPy, on scikit-learn's handwritten digits."""

import time
from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradsmith as gs

WIDTHS = (64, 64, 10)
EPOCHS = 40
BATCH = 64
LEARNING_RATE = 0.1
MOMENTUM = 0.9


def silu(x):
    return x / (1 + np.exp(-x))


def predict(params, images):
    W1, b1, W2, b2 = params
    return silu(images @ W1 + b1) @ W2 + b2


def loss(params, images, onehot):
    logits = predict(params, images)
    shifted = logits - np.max(logits, axis=1, keepdims=True)
    log_probabilities = shifted - np.log(np.sum(np.exp(shifted), axis=1, keepdims=True))
    return -np.mean(np.sum(onehot * log_probabilities, axis=1))


def initial_params(rng):
    params = []
    for fan_in, fan_out in pairwise(WIDTHS):
        params += [rng.normal(size=(fan_in, fan_out)) / np.sqrt(fan_in), np.zeros(fan_out)]
    return params


def train(step, params, images, onehot, rng):
    """Update `params` in place by gradient descent with momentum; return each step's seconds."""
    velocities = [np.zeros_like(param) for param in params]
    seconds = []
    for epoch in range(1, EPOCHS + 1):
        # Whole batches only, so that one compilation serves every step.
        batches = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        losses = []
        for rows in batches:
            batch = images[rows], onehot[rows]
            start = time.perf_counter()
            value, gradients = step(params, *batch)
            seconds.append(time.perf_counter() - start)
            losses.append(value)
            for param, velocity, gradient in zip(params, velocities, gradients, strict=True):
                velocity[...] = MOMENTUM * velocity - LEARNING_RATE * gradient
                param += velocity
        if epoch == 1 or epoch % 10 == 0:
            print(f"epoch {epoch:2}: training loss {np.mean(losses):.4f}")
    return seconds


def main():
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels / 16, digits, test_size=0.25, stratify=digits, random_state=0
    )
    onehot = np.eye(10)[labels]
    rng = np.random.default_rng(0)
    params = initial_params(rng)

    step = gs.value_and_grad(loss)

    start = time.perf_counter()
    lowered = step.lower(params, images[:BATCH], onehot[:BATCH])
    compile_seconds = time.perf_counter() - start
    print(f"The code generated for the loss and its gradient:\n\n{lowered.source}")

    seconds = train(step, params, images, onehot, rng)
    accuracy = np.mean(np.argmax(predict(params, test_images), axis=1) == test_labels)
    print(f"\nHeld-out accuracy: {accuracy:.1%} of {len(test_labels)} images")
    print(f"Compiled once, in {compile_seconds:.2f} s")
    print(f"Time of a step (loss and gradient, {BATCH} images): {1e6 * np.median(seconds):.0f} µs")


if __name__ == "__main__":
    main()
