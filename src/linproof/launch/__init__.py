"""Starting and binding ranks: launchers, Slurm, job scripts, and the watchdog of each rank."""
