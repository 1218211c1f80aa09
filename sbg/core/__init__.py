"""What every other package uses: errors, limits, printing, devices, files, boxes and one image's graph."""
