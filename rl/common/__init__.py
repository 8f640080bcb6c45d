"""What every layer uses: settings, nested observations, spaces, devices and argument checks."""
