-- The parts of bills that have not been replaced. For one provider, account and `holds`, no two
-- overlap.
CREATE TABLE bill_pieces (
    id INTEGER PRIMARY KEY,
    provider TEXT NOT NULL,
    account TEXT NOT NULL,
    holds TEXT NOT NULL,
    source TEXT NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    obtained_ms INTEGER NOT NULL,
    open_from_ms INTEGER,
    notes TEXT NOT NULL
);

-- The columns after `piece` are the fields of `BillLine`.
CREATE TABLE bill_rows (
    piece INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    item TEXT NOT NULL,
    category TEXT NOT NULL,
    model TEXT,
    kind TEXT,
    tier TEXT,
    quantity INTEGER,
    requests INTEGER,
    cost_nanos INTEGER,
    list_nanos INTEGER,
    currency TEXT,
    amount TEXT,
    project TEXT,
    invoice_month TEXT
);
CREATE INDEX bill_rows_by_piece ON bill_rows (piece);

CREATE VIEW bill_lines AS
SELECT
    provider, account, holds, source,
    strftime('%Y-%m-%dT%H:%M:%SZ', line.start_ms / 1000, 'unixepoch') AS start_time,
    strftime('%Y-%m-%dT%H:%M:%SZ', line.end_ms / 1000, 'unixepoch') AS end_time,
    item, category, model, kind, tier, quantity, requests, cost_nanos, list_nanos,
    currency, amount, project, invoice_month,
    ifnull(line.end_ms <= open_from_ms, 1) AS finished,
    strftime('%Y-%m-%dT%H:%M:%SZ', obtained_ms / 1000, 'unixepoch') AS obtained_at
FROM bill_rows AS line JOIN bill_pieces ON bill_pieces.id = line.piece;
