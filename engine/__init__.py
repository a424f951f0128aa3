"""What is left to do, and doing one chunk. Nothing here imports Prefect."""
