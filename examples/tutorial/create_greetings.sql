CREATE TABLE greetings (
  sender        VARCHAR(64)  NOT NULL,
  recipient     VARCHAR(64)  NOT NULL,
  message       VARCHAR(256) NOT NULL,
  greeting_time TIMESTAMP    DEFAULT NOW
);
PARTITION TABLE greetings ON COLUMN sender;

-- The last parameter is in milliseconds since 1970.
CREATE PROCEDURE InsertGreeting PARTITION ON TABLE greetings COLUMN sender AS
  INSERT INTO greetings VALUES (?, ?, ?, TO_TIMESTAMP(MILLISECOND, ?));
