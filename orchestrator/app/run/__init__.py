"""Running a plan: its steps, the runner that carries them out, and the records that they leave."""
