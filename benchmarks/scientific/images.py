"""Making and filtering pictures."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def mandelbrot(re, im, turns):
    x, y = np.meshgrid(re, im)
    c = x + 1j * y
    z = np.zeros_like(c)
    counts = np.zeros(c.shape, dtype=int)
    for turn in range(turns):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts[inside] = turn
    return counts


def game_of_life(board, generations):
    for _ in range(generations):
        padded = np.pad(board, 1, mode="wrap")
        rows, columns = board.shape
        around = sum(padded[i : i + rows, j : j + columns] for i in range(3) for j in range(3)) - board
        board = ((around == 3) | (board == 1) & (around == 2)).astype(np.uint8)
    return board


def _blur(image, sigma):
    reach = int(3 * sigma)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    taps /= taps.sum()
    for axis in (0, 1):
        widths = [(reach, reach) if a == axis else (0, 0) for a in (0, 1)]
        image = sliding_window_view(np.pad(image, widths, mode="reflect"), len(taps), axis=axis) @ taps
    return image


def harris_corners(rgb):
    grey = rgb @ np.array([0.299, 0.587, 0.114]) / 255
    dy, dx = np.gradient(grey)
    xx, yy, xy = (_blur(product, 1.5) for product in (dx * dx, dy * dy, dx * dy))
    response = xx * yy - xy**2 - 0.05 * (xx + yy) ** 2
    response[response < 0.01 * response.max()] = 0
    return response


def denoise_and_equalise(image):
    windows = sliding_window_view(np.pad(image, 1, mode="edge"), (3, 3))
    smooth = np.median(windows, axis=(2, 3)).astype(np.uint8)
    cumulative = np.cumsum(np.bincount(smooth.ravel(), minlength=256))
    return np.interp(smooth, np.arange(256), 255 * cumulative / cumulative[-1])
