import java.util.concurrent.atomic.AtomicLong;
import org.voltdb.client.*;
import org.voltdb.client.VoltBulkLoader.VoltBulkLoader;

/** Writes the benchmark's bids with the vendor's client, and prints the seconds taken: ADDRESS calls|bulk COUNT. */
public class VoltdbJavaClient {
    static final AtomicLong failures = new AtomicLong();
    static final String[] CHANNELS = {"channel-0", "channel-1", "channel-2", "channel-3"};

    static double write(Client client, boolean bulk, long count) throws Exception {
        client.callProcedure("@AdHoc", "TRUNCATE TABLE bids");
        VoltBulkLoader loader = client.getNewBulkLoader("bids", 1000, (row, fields, why) -> failures.incrementAndGet());
        ProcedureCallback callback = response -> {
            if (response.getStatus() != ClientResponse.SUCCESS) failures.incrementAndGet();
        };
        long began = System.nanoTime();
        for (long n = 0; n < count; n++) {
            Object[] row = {n % 1000, n, n * 7 % 10_000, CHANNELS[(int) (n % 4)], 1_700_000_000_000L + n};
            if (bulk) loader.insertRow(n, row);
            else client.callProcedure(callback, "BIDS.insert", row);
        }
        loader.drain();
        client.drain();
        double seconds = (System.nanoTime() - began) / 1e9;
        loader.close();
        return seconds;
    }

    public static void main(String[] arguments) throws Exception {
        Client client = ClientFactory.createClient();
        client.createConnection(arguments[0]);
        boolean bulk = arguments[1].equals("bulk");
        long count = Long.parseLong(arguments[2]);
        write(client, bulk, count / 2); // Lets the compiler warm up.
        System.out.println(write(client, bulk, count));
        client.close();
        System.exit(failures.get() == 0 ? 0 : 1);
    }
}
