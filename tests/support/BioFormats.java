// Answers the requests of readers.py. A request is a line of JSON. An answer is a line of JSON,
// and then as many bytes of pixels as it says.

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.*;
import java.net.URL;
import java.util.*;
import javax.xml.XMLConstants;
import javax.xml.transform.Source;
import javax.xml.transform.stream.StreamSource;
import javax.xml.validation.*;
import loci.common.DebugTools;
import loci.formats.*;
import loci.formats.ome.OMEXMLMetadata;
import ome.units.UNITS;
import ome.units.quantity.Length;
import ome.xml.model.primitives.Color;

public class BioFormats {
  static Schema schema;

  public static void main(String[] arguments) throws Exception {
    URL.setURLStreamHandlerFactory(protocol -> {
      if (Set.of("file", "jar", "jrt").contains(protocol)) return null;
      throw new IllegalStateException("the tests use no network, so no " + protocol);
    });
    PrintStream answers = System.out;
    System.setOut(System.err);
    DebugTools.setRootLevel("OFF");
    var json = new ObjectMapper();
    var requests = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
    for (String line; (line = requests.readLine()) != null; answers.flush()) {
      var answer = new HashMap<String, Object>();
      var pixels = new ByteArrayOutputStream();
      try {
        serve(json.readTree(line), answer, pixels);
      } catch (Exception | LinkageError error) {
        answer.put("error", error.toString());
      }
      answer.put("bytes", pixels.size());
      answers.write(json.writeValueAsBytes(answer));
      answers.write('\n');
      pixels.writeTo(answers);
    }
  }

  static void serve(JsonNode request, Map<String, Object> answer, OutputStream pixels)
      throws Exception {
    if (request.has("xml")) {
      validate(request.get("xml").asText());
      return;
    }
    try (var reader = new ImageReader()) {
      // As QuPath does: a pyramid is one series.
      reader.setFlattenedResolutions(false);
      reader.setMetadataStore(MetadataTools.createOMEXMLMetadata());
      reader.setId(request.get("path").asText());
      var all = new ArrayList<Object>();
      for (int series = 0; series < reader.getSeriesCount(); series++) {
        all.add(describe(reader, series));
      }
      answer.put("series", all);
      if (request.has("level")) {
        reader.setSeries(request.get("series").asInt());
        reader.setResolution(request.get("level").asInt());
        answer.put("interleaved", reader.isInterleaved());
        answer.put("little_endian", reader.isLittleEndian());
        answer.put("dtype", FormatTools.getPixelTypeString(reader.getPixelType()));
        for (int t = 0; t < reader.getSizeT(); t++)
          for (int c = 0; c < reader.getEffectiveSizeC(); c++)
            for (int z = 0; z < reader.getSizeZ(); z++)
              pixels.write(reader.openBytes(reader.getIndex(z, c, t)));
      }
    }
  }

  static Map<String, Object> describe(ImageReader reader, int series) {
    var ome = (OMEXMLMetadata) reader.getMetadataStore();
    var found = new HashMap<String, Object>();
    reader.setSeries(series);
    found.put("format", reader.getFormat());
    found.put("name", ome.getImageName(series));
    found.put("dtype", FormatTools.getPixelTypeString(reader.getPixelType()));
    found.put("samples", reader.getRGBChannelCount());
    found.put("interleaved", reader.isInterleaved());
    found.put("mpp", Arrays.asList(
        micrometres(ome.getPixelsPhysicalSizeX(series)),
        micrometres(ome.getPixelsPhysicalSizeY(series)),
        micrometres(ome.getPixelsPhysicalSizeZ(series))));
    found.put("magnification", magnification(ome, series));
    var names = new ArrayList<String>();
    var colors = new ArrayList<String>();
    for (int channel = 0; channel < ome.getChannelCount(series); channel++) {
      Color color = ome.getChannelColor(series, channel);
      names.add(ome.getChannelName(series, channel));
      colors.add(color == null ? null : String.format("%06X", color.getValue() >>> 8));
    }
    found.put("channel_names", names);
    found.put("channel_colors", colors);
    var levels = new ArrayList<Object>();
    for (int level = 0; level < reader.getResolutionCount(); level++) {
      reader.setResolution(level);
      levels.add(List.of(reader.getSizeT(), reader.getSizeC(), reader.getSizeZ(),
          reader.getSizeY(), reader.getSizeX()));
    }
    found.put("levels", levels);
    return found;
  }

  static Double micrometres(Length length) {
    Number value = length == null ? null : length.value(UNITS.MICROMETER);
    return value == null ? null : value.doubleValue();
  }

  // Of the objective that the image's settings name, which is where QuPath looks.
  static Double magnification(OMEXMLMetadata ome, int series) {
    String wanted;
    try {
      wanted = ome.getObjectiveSettingsID(series);
    } catch (NullPointerException noSettings) {
      return null;
    }
    for (int instrument = 0; instrument < ome.getInstrumentCount(); instrument++)
      for (int objective = 0; objective < ome.getObjectiveCount(instrument); objective++)
        if (ome.getObjectiveID(instrument, objective).equals(wanted))
          return ome.getObjectiveNominalMagnification(instrument, objective);
    return null;
  }

  static void validate(String xml) throws Exception {
    if (schema == null) {
      var factory = SchemaFactory.newDefaultInstance();
      factory.setProperty(XMLConstants.ACCESS_EXTERNAL_SCHEMA, "");
      factory.setProperty(XMLConstants.ACCESS_EXTERNAL_DTD, "");
      schema = factory.newSchema(new Source[] {inJar("external/xml.xsd"), inJar("2016-06/ome.xsd")});
    }
    schema.newValidator().validate(new StreamSource(new StringReader(xml)));
  }

  static Source inJar(String name) {
    return new StreamSource(ImageReader.class.getResourceAsStream("/released-schema/" + name));
  }
}
