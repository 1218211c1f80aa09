"""The frozen detectors, one module for each kind, behind the interface of `base.Detector`."""
