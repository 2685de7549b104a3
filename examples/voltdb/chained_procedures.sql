CREATE TABLE cards (card BIGINT NOT NULL PRIMARY KEY, account VARCHAR(40) NOT NULL);
PARTITION TABLE cards ON COLUMN card;

CREATE TABLE bookings (
  account VARCHAR(40)  NOT NULL,
  id      VARCHAR(300) NOT NULL,
  amount  BIGINT       NOT NULL,
  PRIMARY KEY (account, id)
);
PARTITION TABLE bookings ON COLUMN account;

CREATE VIEW balances (account, payments, total) AS
  SELECT account, COUNT(*), SUM(amount) FROM bookings GROUP BY account;

CREATE PROCEDURE FindAccount PARTITION ON TABLE cards COLUMN card AS
  SELECT account FROM cards WHERE card = ?;

CREATE PROCEDURE Book PARTITION ON TABLE bookings COLUMN account AS
  UPSERT INTO bookings VALUES (?, ?, ?);
