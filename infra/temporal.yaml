# Lets a worker start the attempt that it has just scheduled, without a trip through the queue.
system.enableActivityEagerExecution:
  - value: true
# Shares a backlog fairly between accounts.
matching.enableFairness:
  - value: true
# Lets workers end a frozen peer's open polls, which would otherwise swallow tasks.
frontend.enableCancelWorkerPollsOnShutdown:
  - value: true
