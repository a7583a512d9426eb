"""Optical coherence tomography: a kernel of our own feeds an FFT, with no copy between them.

A spectrometer samples each row evenly in wavelength. Resampled evenly in wavenumber and windowed,
a row's Fourier transform is the profile of what reflects the light, by depth.
"""
