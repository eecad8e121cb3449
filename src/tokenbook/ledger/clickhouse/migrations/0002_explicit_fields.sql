-- Fields of record format 2. The store then derives the affected rows again, which fills them in.
ALTER TABLE call_rows
    ADD COLUMN IF NOT EXISTS client_reported UInt8,
    ADD COLUMN IF NOT EXISTS reported_nanos Nullable(Int64) CODEC(T64, LZ4),
    ADD COLUMN IF NOT EXISTS corrections Int64 CODEC(T64, LZ4),
    ADD COLUMN IF NOT EXISTS rejected_by LowCardinality(Nullable(String)),
    ADD COLUMN IF NOT EXISTS rejected_limit_nanos Nullable(Int64) CODEC(T64, LZ4),
    ADD COLUMN IF NOT EXISTS unpriced_model LowCardinality(Nullable(String)),
    -- One for each of `charge_lines`, which keeps its shape because the view `calls` shows it.
    ADD COLUMN IF NOT EXISTS no_charge_reasons Array(LowCardinality(String))
        MATERIALIZED arrayMap(line -> JSONExtractString(line, 8), JSONExtractArrayRaw(charges));

-- This runs in the background. Until it ends, the column is computed when it is read.
ALTER TABLE call_rows MATERIALIZE COLUMN no_charge_reasons
