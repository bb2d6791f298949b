"""Run directories, serialization, migrations, log readers and export."""
