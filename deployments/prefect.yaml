# Two deployments of map_chunks. Copy this file to your project's root, beside the file that
# holds your transform, and edit the parameters. Then:
#
#   prefect work-pool create chunks --type process
#   prefect deploy --all
#   PROJECT_DIRECTORY=$PWD prefect worker start --pool chunks
#
# Prefect stores and shows parameters in clear, including what its templates expand to. So name a
# block, as in the comments below, and never write a key here: a run refuses one.

# Where a run finds your code, and what relative paths start from. Set PROJECT_DIRECTORY for the
# worker, or write the path here. On other machines, use the git_clone step instead.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $PROJECT_DIRECTORY }}"

deployments:
  # Each night, calls the transform for the rows that are new. A run that finds the last one still
  # working ends as Skipped, so no concurrency limit is needed.
  - name: nightly
    description: Answers the questions that have arrived since the last run.
    entrypoint: prefect_chunks.map_chunks # The installed package, not a file of yours.
    work_pool:
      name: chunks
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    parameters: &job
      source: questions/*.jsonl
      transform: llm:ask # The function `ask` in llm.py.
      output: answers
      concurrency: 8
      retries: 2
      # credentials: aws-credentials/prod
      # fn_kwargs:
      #   api_key: {$ref: {block_document_slug: secret/api-key}}

  # Started by hand, and computes every row again: for when the service behind the transform has
  # changed. Readers see the old version until the new one is whole. Retry resumes it.
  - name: backfill
    description: Answers every question again.
    entrypoint: prefect_chunks.map_chunks
    work_pool:
      name: chunks
    parameters:
      <<: *job
      refresh: true
