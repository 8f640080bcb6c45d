from tests.run.conftest import command, mistake, own_folder_and_one_thread

__all__ = ["command", "mistake", "own_folder_and_one_thread"]
