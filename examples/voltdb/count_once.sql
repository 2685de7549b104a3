-- An id must be kept for as long as its record can be replayed.
CREATE TABLE seen (
  card    BIGINT       NOT NULL,
  id      VARCHAR(300) NOT NULL,
  seen_at TIMESTAMP    DEFAULT NOW NOT NULL,
  PRIMARY KEY (card, id)
) USING TTL 7 DAYS ON COLUMN seen_at;
PARTITION TABLE seen ON COLUMN card;
CREATE INDEX seen_by_age ON seen (seen_at);

CREATE STREAM new_payments PARTITION ON COLUMN card (card BIGINT NOT NULL, amount BIGINT NOT NULL);

CREATE VIEW exact_totals (card, payments, total) AS
  SELECT card, COUNT(*), SUM(amount) FROM new_payments GROUP BY card;

CREATE PROCEDURE CountOnce PARTITION ON TABLE seen COLUMN card AS BEGIN
  INSERT INTO seen (card, id) VALUES (?, ?);
  INSERT INTO new_payments VALUES (?, ?);
END;
