CREATE TABLE maximum (amount BIGINT NOT NULL PRIMARY KEY);

-- One transaction: add the offer, keep the largest row, return it.
CREATE PROCEDURE OfferMaximum AS BEGIN
  UPSERT INTO maximum VALUES (?);
  DELETE FROM maximum ORDER BY amount DESC OFFSET 1;
  SELECT amount FROM maximum;
END;
