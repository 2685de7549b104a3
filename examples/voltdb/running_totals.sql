CREATE STREAM payment_stream PARTITION ON COLUMN card (card BIGINT NOT NULL, amount BIGINT NOT NULL);

CREATE VIEW card_totals (card, payments, total) AS
  SELECT card, COUNT(*), SUM(amount) FROM payment_stream GROUP BY card;

CREATE PROCEDURE AddPayment PARTITION ON TABLE payment_stream COLUMN card AS BEGIN
  INSERT INTO payment_stream VALUES (?, ?);
  SELECT payments, total FROM card_totals WHERE card = ?;
END;
