"""Train a Mamba block to name the last marked symbol among distractors, and then ask it about longer sequences."""

import matplotlib.pyplot as plt
import numpy as np

import fusile as fs
from fusile import nn

SYMBOLS, WIDTH, TRAINED, ASKED = 8, 32, 48, 192


def sequences(rng, count, length, rate):
    """Tokens from SYMBOLS up are marked, and so is the first. Each position's label is the last marked symbol."""
    symbols, is_marked = rng.integers(SYMBOLS, size=(count, length)), rng.random((count, length)) < rate
    is_marked[:, 0] = True
    last = np.maximum.accumulate(is_marked * np.arange(length), axis=1)
    return symbols + SYMBOLS * is_marked, np.take_along_axis(symbols, last, 1)


@fs.jit(donate="state")
def next_answer(model, tokens, state):
    y, state = model[1].decode(model[0](tokens[:, None]), state)
    return model[2:](y)[:, 0].argmax(-1), state


def main():
    rng, keys = np.random.default_rng(0), fs.random.split(fs.random.key(0), 3)
    model = nn.Sequential(
        nn.Embedding(2 * SYMBOLS, WIDTH, key=keys[0]),
        nn.Mamba(WIDTH, key=keys[1]),
        nn.RMSNorm(WIDTH),
        nn.Linear(WIDTH, SYMBOLS, key=keys[2]),
    )
    data, optimizer = sequences(rng, 600 * 16, TRAINED, 0.05), fs.optim.Adam(1e-2)
    model, history = nn.fit(model, data, loss=nn.cross_entropy, optimizer=optimizer, epochs=1, batch_size=16)

    # One mark, and then only distractors, a token at a time.
    (tokens, labels), state, answers = sequences(rng, 128, ASKED, 0), model[1].new_state(128), []
    for column in tokens.T.copy():
        answer, state = next_answer(model, column, state)
        answers.append(answer)
    accuracy = (np.stack(answers, 1) == labels).mean(0)
    size = state.recent[0].nbytes + state.h[0].nbytes
    print(f"Trained on {TRAINED} tokens. The state is {size:,} bytes at any length.")
    for length in (TRAINED, 2 * TRAINED, ASKED):
        print(f"After {length} tokens: accuracy {accuracy[length - 1]:.1%}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(6, 3), layout="constrained")
    left.semilogy(history.step_losses)
    left.set(xlabel="step", ylabel="cross-entropy")
    right.plot(accuracy)
    right.axvline(TRAINED, color="gray", linestyle="--", label="length in training")
    right.axhline(1 / SYMBOLS, color="gray", linestyle=":", label="chance")
    right.set(xlabel="tokens since the mark", ylabel="accuracy", ylim=(0, 1.05))
    right.legend(loc="center right")
    figure.savefig("state_space.png", dpi=90)


if __name__ == "__main__":
    main()
