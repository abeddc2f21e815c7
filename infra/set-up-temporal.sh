#!/bin/sh
# Compose runs this before Temporal starts, with `schema`, and after, with `namespace`.
# Both are safe to repeat.
set -eu

schema() {
    temporal-sql-tool --db "$1" create
    temporal-sql-tool --db "$1" setup-schema -v 0.0
    temporal-sql-tool --db "$1" update-schema -d "/etc/temporal/schema/postgresql/v12/$2/versioned"
}

if [ "$1" = schema ]; then
    schema temporal temporal
    schema temporal_visibility visibility
    exit
fi

# The server opens its port before it is ready, and then caches its namespaces.
for _ in $(seq 60); do
    temporal workflow count >/dev/null 2>&1 && exit
    temporal operator namespace create --namespace "${TEMPORAL_NAMESPACE:-default}" || true
    sleep 2
done
exit 1
