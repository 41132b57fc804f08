"""Filters and spectra."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def welch(signal, rate, segment=512):
    window = np.hanning(segment)
    frames = sliding_window_view(signal, segment)[:: segment // 2]
    frames = frames - frames.mean(axis=1, keepdims=True)
    power = np.mean(np.abs(np.fft.rfft(frames * window)) ** 2, axis=0) / (rate * np.sum(window**2))
    power[1:-1] *= 2
    return np.fft.rfftfreq(segment, 1 / rate)[power.argmax()], 10 * np.log10(power)


def matched_filter(counts, calibration, pulse, cutoff):
    volts = np.polyval(calibration, counts)
    n = np.arange(63) - 31
    taps = np.sinc(2 * cutoff * n) * np.hamming(63)
    smooth = np.convolve(volts, taps / taps.sum(), mode="same")
    score = np.correlate(smooth - smooth.mean(), pulse, mode="valid")
    peaks = (score[1:-1] > score[:-2]) & (score[1:-1] > score[2:]) & (score[1:-1] > 2 * score.std())
    return np.argmax(score), np.count_nonzero(peaks), score[1:-1][peaks].mean()


def kalman(readings, dt):
    """A point that moves in a plane at a steady speed."""
    move = np.eye(4) + dt * np.eye(4, k=2)
    look, jitter, noise = np.eye(2, 4), 1e-3 * np.eye(4), 0.25 * np.eye(2)
    state, covariance = np.zeros(4), np.eye(4)
    track = []
    for reading in readings:
        state, covariance = move @ state, move @ covariance @ move.T + jitter
        gain = covariance @ look.T @ np.linalg.inv(look @ covariance @ look.T + noise)
        state = state + gain @ (reading - look @ state)
        covariance = (np.eye(4) - gain @ look) @ covariance
        track.append(state)
    return np.array(track)
