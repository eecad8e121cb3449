// An empty ledger's page gives way to the real one when the first call arrives.
setInterval(async () => {
  if (document.hidden) return;
  const log = await fetch("/api/calls?limit=1").then((reply) => reply.json(), () => ({}));
  if (log.calls?.length) location.reload();
}, 2000);
