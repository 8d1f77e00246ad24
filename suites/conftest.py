# These take long, and run only when named: `pytest suites/full`.
collect_ignore = ["full"]
