import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.runtime.client.JobCancellationException;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.table.api.bridge.java.StreamTableEnvironment;
import org.apache.flink.table.functions.FunctionContext;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.util.ExceptionUtils;

/**
 * Runs one Flink job after another in one JVM, which so stays warm. A line of input names a folder that holds
 * settings.txt and job.sql; the next line stops that job, after which the folder gets a file named stopped.
 */
public class RunSql {
    public static class CountC extends ScalarFunction {
        public Long eval(String text) {
            long count = 0;
            for (int at = text.indexOf('c'); at >= 0; at = text.indexOf('c', at + 1)) count++;
            return count;
        }
    }

    public static class SideInput extends ScalarFunction {
        private transient Map<Long, String> values;

        @Override
        public void open(FunctionContext context) {
            values = new HashMap<>();
            for (long key = 0; key < 10_000; key++) values.put(key, Long.toString(key));
        }

        public String eval(Long key) {
            return values.get(key);
        }
    }

    static JobClient start(Path folder) throws Exception {
        Configuration settings = new Configuration();
        for (String line : Files.readAllLines(folder.resolve("settings.txt"))) {
            String[] pair = line.split("=", 2);
            settings.setString(pair[0], pair[1]);
        }
        StreamTableEnvironment tables = StreamTableEnvironment.create(
                StreamExecutionEnvironment.getExecutionEnvironment(settings),
                EnvironmentSettings.newInstance().withConfiguration(settings).build());
        tables.createTemporaryFunction("count_c", CountC.class);
        tables.createTemporaryFunction("side_input", SideInput.class);
        TableResult last = null;
        for (String statement : Files.readString(folder.resolve("job.sql")).split(";")) {
            last = tables.executeSql(statement);
        }
        return last.getJobClient().orElseThrow();
    }

    static void fail(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }

    public static void main(String[] arguments) {
        BufferedReader commands = new BufferedReader(new InputStreamReader(System.in));
        try {
            for (String folder; (folder = commands.readLine()) != null; ) {
                JobClient job = start(Path.of(folder));
                var ended = job.getJobExecutionResult().handle((result, error) -> {
                    if (error != null && ExceptionUtils.findThrowable(error, JobCancellationException.class).isEmpty()) {
                        fail(error);
                    }
                    return null;
                });
                commands.readLine();
                job.cancel();
                ended.get();
                System.gc();
                Files.writeString(Path.of(folder, "stopped"), "");
            }
        } catch (Throwable error) {
            fail(error);
        }
    }
}
