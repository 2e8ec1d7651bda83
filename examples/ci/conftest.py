import fastlaunch.testing

pytest_plugins = ["fastlaunch.testing.plugin"]

fastlaunch.testing.start()  # before torch is imported, which loads the real driver where there is one
fastlaunch.install()
