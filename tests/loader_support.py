"""Published datasets for the loader's tests, made without a flow."""

from datetime import UTC, datetime

from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.parts import Part, Section, write_checkpoint
from prefect_chunks.storage.versions import File, History, Manifest, new_data_name


def publish(url, *tables, keep=2):
    """Commit a version with a file for each table, and delete what no kept version names."""
    folder, files = open_folder(url), []
    history = History.read(folder, folder.list())
    for table in tables:
        saved = write_checkpoint(folder, new_data_name(), Section("key", "work"), table)
        files.append(File(saved.name, Part([saved.stored_schema], [saved.section])))
    history.commit(Manifest(history.number + 1, datetime.now(UTC), files), keep)
    kept = {file.name for manifest in history.kept.values() for file in manifest.files}
    folder.delete([name for name in folder.list() if name.startswith("data/") and name not in kept])
