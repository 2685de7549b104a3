-- For kafka-to-voltdb.yaml.
CREATE TABLE greetings (
  sender VARCHAR(64) NOT NULL,
  recipient VARCHAR(64) NOT NULL,
  message VARCHAR(256) NOT NULL,
  greeting_time TIMESTAMP DEFAULT NOW
);
PARTITION TABLE greetings ON COLUMN sender;
CREATE PROCEDURE InsertGreeting PARTITION ON TABLE greetings COLUMN sender
  AS INSERT INTO greetings VALUES (?, ?, ?, TO_TIMESTAMP(MILLISECOND, ?));

-- For card-limits.yaml. A card with no row here may spend 500.
CREATE TABLE card_limits (card BIGINT NOT NULL PRIMARY KEY, most BIGINT NOT NULL);
PARTITION TABLE card_limits ON COLUMN card;
CREATE PROCEDURE CardLimit PARTITION ON TABLE card_limits COLUMN card
  AS SELECT COALESCE(MAX(most), 500) AS most FROM card_limits WHERE card = ?;
CREATE TABLE refused_payments (card BIGINT NOT NULL, amount BIGINT NOT NULL);
PARTITION TABLE refused_payments ON COLUMN card;
